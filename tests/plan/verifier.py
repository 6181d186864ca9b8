"""Judges a list of operations without the schedule's help: it reads only their kinds, buffers and waits."""


def first_fault(steps):
    """`steps` are (trigger, operations). Return what goes wrong first, or None.

    It keeps, for each piece of memory, the last work on either stream that touched it, and what each stream has
    waited for. Compute goes on reading the weights of a `Need` until the next one, whatever is issued meanwhile.
    """
    holder, reading, fills = {}, set(), {}
    touched_by_compute, touched_by_transfer = {"shards": 0}, {}
    num_compute, followed, num_transfers, awaited = 0, -1, 0, 0
    for trigger, operations in steps:
        kind = type(trigger).__name__
        num_compute += 1
        touched_by_compute |= dict.fromkeys(reading, num_compute)
        if kind == "Drop":
            holder = {buffer: unit for buffer, unit in holder.items() if unit not in trigger.units}
        for operation in operations:
            if operation.kind in ("gather", "regather", "reduce", "average"):
                followed = num_compute if operation.waits else followed
                num_transfers += 1
                memory = {operation.buffer, "shards" if operation.kind == "gather" else None} - {None}
                if any(touched_by_compute.get(piece, -1) > followed for piece in memory):
                    return f"{operation} may overtake compute"
                touched_by_transfer |= dict.fromkeys(memory, num_transfers)
                if operation.kind == "reduce" and fills.get(operation.buffer) != operation.unit:
                    return f"{operation} sends another unit's gradient"
                if "gather" in operation.kind:
                    holder[operation.buffer] = operation.unit
                continue
            awaited, num_compute = awaited + operation.waits, num_compute + 1
            if operation.kind == "compute":
                units = {*trigger.units, *trigger.pinned}
                memory = reading = {buffer for buffer, unit in holder.items() if unit in units}
                if sorted(holder[buffer] for buffer in reading) != sorted(units):
                    return f"{trigger} finds {holder}"
            elif operation.kind == "verify":
                memory = {"shards", *(buffer for buffer, unit in holder.items() if unit in trigger.units)}
            elif operation.kind == "fill":
                memory, fills[operation.buffer] = {operation.buffer}, operation.unit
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
