"""The gated delta rule, Mamba-2's scan and their convolution as they are defined: token by token,
and one sequence at a time. They have the arguments of the CUDA kernels."""

import itertools

import torch
from torch.nn.functional import conv1d, silu, softplus


def _sequences(x, cu_seqlens):
    """(number, row, tokens) of each sequence."""
    if cu_seqlens is None:
        return [(row, row, range(x.shape[1])) for row in range(len(x))]
    bounds = itertools.pairwise(torch.as_tensor(cu_seqlens).tolist())
    return [(number, 0, range(*ends)) for number, ends in enumerate(bounds)]


def l2norm(x, eps=1e-6):
    return x * (x.square().sum(-1, keepdim=True) + eps).rsqrt()


def delta_rule(q, k, v, g, beta, initial_state=None, cu_seqlens=None, **options):
    if options.get("use_qk_l2norm_in_kernel"):
        q, k = l2norm(q), l2norm(k)
    q, k = (t.repeat_interleave(v.shape[2] // k.shape[2], 2) for t in (q, k))
    outputs, finals = [], []
    for number, row, tokens in _sequences(v, cu_seqlens):
        state = v.new_zeros(v.shape[2], k.shape[3], v.shape[3])
        state = state if initial_state is None else initial_state[number]
        for t in tokens:
            state = state * g[row, t, :, None, None].exp()
            error = v[row, t] - (state * k[row, t, :, :, None]).sum(1)
            state = state + k[row, t, :, :, None] * (beta[row, t, :, None] * error)[:, None]
            outputs.append((state * q[row, t, :, :, None]).sum(1) * k.shape[3] ** -0.5)
        finals.append(state)
    return torch.stack(outputs).view(v.shape), torch.stack(finals)


def mamba_scan(x, dt, A, B, C, D, z, dt_bias, initial_states=None, cu_seqlens=None):
    dt = softplus(dt + dt_bias)
    B, C = (t.repeat_interleave(x.shape[2] // t.shape[2], 2) for t in (B, C))
    outputs, finals = [], []
    for number, row, tokens in _sequences(x, cu_seqlens):
        state = x.new_zeros(*x.shape[2:], B.shape[3])
        state = state if initial_states is None else initial_states[number]
        for t in tokens:
            step = dt[row, t, :, None, None]
            state = state * (step * A[:, None, None]).exp()
            state = state + step * x[row, t, :, :, None] * B[row, t, :, None]
            outputs.append((state * C[row, t, :, None]).sum(2))
        finals.append(state)
    y = torch.stack(outputs).view(x.shape) + D.view(len(A), -1) * x
    return y if z is None else y * silu(z), torch.stack(finals)


def convolution(x, weight, bias=None, initial_state=None, cu_seqlens=None, **options):
    """With SiLU, on [batch, tokens, channels]."""
    outputs, finals = [], []
    for number, row, tokens in _sequences(x, cu_seqlens):
        state = x.new_zeros(weight.shape) if initial_state is None else initial_state[number]
        stream = torch.cat([state, x[row, tokens.start : tokens.stop].t()], 1)
        outputs.append(conv1d(stream, weight[:, None], bias, groups=len(weight))[:, 1:].t())
        finals.append(stream[:, len(tokens) :])
    return silu(torch.cat(outputs)).view(x.shape), torch.stack(finals)


def mamba_convolution_and_scan(zxbcdt, weight, bias, dt_bias, A, *, D, headdim, ngroups, **_):
    """In float64."""
    weight, bias, dt_bias, A, D = (t.double() for t in (weight, bias, dt_bias, A, D))
    z, xbc, dt = zxbcdt.double().split([len(A) * headdim, len(weight), len(A)], -1)
    xbc = convolution(xbc, weight, bias)[0]
    x, (B, C) = xbc[..., : z.shape[-1]], xbc[..., z.shape[-1] :].chunk(2, -1)
    x, z = (t.unflatten(-1, (-1, headdim)) for t in (x, z))
    B, C = (t.unflatten(-1, (ngroups, -1)) for t in (B, C))
    return mamba_scan(x, dt, A, B, C, D, z, dt_bias)[0].flatten(2).to(zxbcdt.dtype)


class GroupedNorm(torch.nn.Module):
    def __init__(self, size, eps, group_size, **_):
        super().__init__()
        self.weight, self.eps, self.group = torch.nn.Parameter(torch.ones(size)), eps, group_size

    def forward(self, x):
        groups = x.unflatten(-1, (-1, self.group))
        return torch.rms_norm(groups, [self.group], None, self.eps).flatten(-2) * self.weight
