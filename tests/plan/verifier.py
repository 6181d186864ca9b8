"""Judges a list of operations without the schedule's help: it reads only their kinds, streams, places and waits."""

from collections import Counter


def first_fault(steps):
    """`steps` are (trigger, operations). Return what goes wrong first, or None.

    Each stream has a vector clock, and each piece of memory the clock of the last work that touched it. Compute goes
    on reading the weights of an `Unshard` until the next one, whatever is issued meanwhile.
    """
    clocks = {name: Counter() for name in ("compute", "network", "fabric")}
    touched, ended, holder, reading = {"shards": ("compute", 1)}, {}, {}, set()
    for trigger, operations in steps:
        clocks["compute"]["compute"] += 1
        touched |= dict.fromkeys(reading, ("compute", clocks["compute"]["compute"]))
        if type(trigger).__name__ == "Drop":
            holder = {place: group for place, group in holder.items() if group not in trigger.groups}
        for operation in operations:
            kind, group, stream = operation.kind, operation.group, operation.access.stream
            for wait in operation.waits:
                clocks[stream] |= clocks["compute"] if wait.stream == "compute" else ended[wait]
            clocks[stream][stream] += 1
            ended[operation.access] = clocks[stream].copy()
            source, target = {
                "gather": ("shards", operation.between or operation.buffer),
                "regather": (operation.between, operation.buffer),
                "local_reduce": (operation.buffer, operation.between),
                "reduce": (operation.between or operation.buffer, ("gradients", group)),
                "average": (("gradients", group),) * 2,
                "fill": (None, operation.buffer),
            }.get(kind, (None, None))
            if source not in (None, "shards") and holder.get(source) != group:
                return f"{operation} finds group {holder.get(source)}"
            memory = {source, target} - {None}
            if target is not None:
                holder[target] = group
            elif kind == "compute":
                groups = {*trigger.groups, *trigger.pinned}
                memory = reading = {
                    at for at, held in holder.items() if held in groups and at[0] in ("gather", "resident")
                }
                if sorted(holder[buffer] for buffer in reading) != sorted(groups):
                    return f"{trigger} finds {holder}"
            else:  # The user may read and write anything, and a comparison reads any copy.
                memory = {place for place in touched if place == "shards" or place[0] in ("gradients", "copy")}
                memory |= {place for place in touched if place[0] in ("gather", "resident") and kind == "verify"}
                holder = {place: held for place, held in holder.items() if place[0] != "slice"}
            for place in memory:
                other, time = touched.get(place, (stream, 0))
                if clocks[stream][other] < time:
                    return f"{operation} may overtake {other} in {place}"
                touched[place] = (stream, clocks[stream][stream])
    return None
