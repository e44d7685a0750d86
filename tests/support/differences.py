"""How the steps of some ranks differ from those of stock Megatron on one."""

import torch

TOLERANCES = {torch.float32: 2e-4, torch.bfloat16: 0.1}  # Of a tensor's largest gradient.


def differences(ranks, stock, dtype):
    """Only the first measures that differ: the later ones follow from them."""
    for step in range(len(stock["steps"])):
        found = {}
        for ours, name in ((r, name) for r in ranks for name in ("loss", "gradient norm")):
            got, wanted = ours["steps"][step][name], stock["steps"][step][name]
            if not abs(got / wanted - 1) < TOLERANCES[dtype] / (10 if dtype.itemsize > 2 else 3):
                found[name] = f"{name}: {got} for {wanted} in step {step}"
        gradients = "gradient" in ranks[0]["steps"][step]
        if gradients:
            found |= _tensor_differences(ranks, stock, step, "gradient", dtype)
        if not (gradients and found):
            found |= _tensor_differences(ranks, stock, step, "update", dtype)
        if found:
            return list(found.values())
    return []


def _tensor_differences(ranks, stock, step, measure, dtype):
    wanted, covered, rounding, found = {}, {}, {}, {}
    for key, shape, place, index in stock["shards"]:
        wanted.setdefault(key, torch.zeros(shape))[place] = stock["steps"][step][measure][index]
        covered[key] = torch.zeros(shape, dtype=torch.bool)
        largest = stock["steps"][step]["weight"][index].abs().max() * (measure == "update")
        rounding[key] = max(rounding.get(key, 0), 2 * torch.finfo(dtype).eps * largest)
    # A gradient that is zero in theory, such as that of a key's bias, is only rounding.
    floor = (1e-3 if dtype.itemsize > 2 else 0.05) * max(w.abs().max() for w in wanted.values())
    for ours in ranks:
        for key, _, place, index in ours["shards"]:
            if key not in wanted:
                found[key] = f"{key}: unknown to stock Megatron"
                continue
            error = (ours["steps"][step][measure][index] - wanted[key][place]).abs().max()
            error = (error - rounding[key]) / max(wanted[key].abs().max(), floor)
            covered[key][place] = True
            if not error < TOLERANCES[dtype]:
                found[key] = f"{key}: {measure} off by {error:.2g} in step {step}"
    return found | {key: f"{key}: missing" for key in covered if not covered[key].all()}
