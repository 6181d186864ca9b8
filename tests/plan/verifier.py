"""Judges a list of operations without the schedule's help: it reads only their kinds, buffers and waits."""


def first_fault(steps):
    """`steps` are (trigger, operations). Return what goes wrong first, or None.

    It keeps, for each piece of memory, the last work on either stream that touched it, and what each stream has
    waited for. Compute goes on reading the weights of a `Unshard` until the next one, whatever is issued meanwhile.
    """
    holder, reading, fills = {}, set(), {}
    touched_by_compute, touched_by_transfer = {"shards": 0}, {}
    num_compute, followed, num_transfers, awaited = 0, -1, 0, 0
    for trigger, operations in steps:
        kind = type(trigger).__name__
        num_compute += 1
        touched_by_compute |= dict.fromkeys(reading, num_compute)
        if kind == "Drop":
            holder = {buffer: group for buffer, group in holder.items() if group not in trigger.groups}
        for operation in operations:
            if operation.kind in ("gather", "regather", "reduce", "average"):
                followed = num_compute if operation.waits else followed
                num_transfers += 1
                memory = {operation.buffer, "shards" if operation.kind == "gather" else None} - {None}
                if any(touched_by_compute.get(piece, -1) > followed for piece in memory):
                    return f"{operation} may overtake compute"
                touched_by_transfer |= dict.fromkeys(memory, num_transfers)
                if operation.kind == "reduce" and fills.get(operation.buffer) != operation.group:
                    return f"{operation} sends another group's gradient"
                if "gather" in operation.kind:
                    holder[operation.buffer] = operation.group
                continue
            awaited, num_compute = awaited + operation.waits, num_compute + 1
            if operation.kind == "compute":
                groups = {*trigger.groups, *trigger.pinned}
                memory = reading = {buffer for buffer, group in holder.items() if group in groups}
                if sorted(holder[buffer] for buffer in reading) != sorted(groups):
                    return f"{trigger} finds {holder}"
            elif operation.kind == "verify":
                memory = {"shards", *(buffer for buffer, group in holder.items() if group in trigger.groups)}
            elif operation.kind == "fill":
                memory, fills[operation.buffer] = {operation.buffer}, operation.group
            else:
                memory = {"shards"}
                if any(
                    piece != "shards" and piece.kind in ("reduce", "outer", "sum") and number > awaited
                    for piece, number in touched_by_transfer.items()
                ):
                    return "the user may read gradients that are still being reduced"
            if any(touched_by_transfer.get(piece, 0) > awaited for piece in memory):
                return f"{operation} may overtake a transfer"
            touched_by_compute |= dict.fromkeys(memory, num_compute)
    return None
