"""``npu_moe_token_permute`` and ``npu_moe_token_unpermute``."""

from __future__ import annotations

import torch
import torch_npu
from torch import Tensor

from npu_adapter.acceptance.comparison import bf16_noise, compare, margin, noise, same
from npu_adapter.acceptance.definition import check, probe
from npu_adapter.ops.token_permute import permute, token_of_row, unpermute


@check("npu_moe_token_permute and npu_moe_token_unpermute", "token_permute")
def token_permute() -> str:
    routing = torch.zeros(33, 8, dtype=torch.bool).scatter(1, noise(33, 8).topk(2).indices, True)
    expert, token = routing.t().nonzero().unbind(1)

    def there(tokens: Tensor, probs: Tensor) -> tuple[Tensor, Tensor]:
        result = permute(tokens, routing.to("npu"), probs, padded=False)
        assert result is not None and result[1] is not None
        same("the order of the rows", token_of_row(result[2]), token)
        return result[0] * result[1][:, None], result[2]

    def rows(tokens: Tensor, probs: Tensor) -> Tensor:
        return tokens[token] * probs[token, expert, None]

    inputs = {"the tokens": noise(33, 128), "the probabilities": noise(33, 8)}
    return margin(
        compare(lambda *x: there(*x)[0], rows, inputs, [torch.bfloat16]),
        compare(
            lambda *x: unpermute(*there(*x)),
            lambda tokens, probs: tokens * (probs * routing).sum(1, keepdim=True),
            inputs,
            [torch.bfloat16],
        ),
    )


@probe("the token permutation takes fp16 and fp32")
def permute_dtypes() -> None:
    experts = noise(32, 8).topk(2).indices.to("npu")

    def there_and_back(tokens: Tensor) -> Tensor:
        rows, index = torch_npu.npu_moe_token_permute(tokens, experts)
        return torch_npu.npu_moe_token_unpermute(rows, index, rows.new_ones(32, 2))

    inputs = {"the tokens": noise(32, 128)}
    compare(there_and_back, lambda tokens: 2 * tokens, inputs, [torch.float16, torch.float32])


@probe("the token permutation pads to a capacity")
def padded_permute() -> None:
    tokens, chosen = bf16_noise(32, 128)[0], noise(4, 32).topk(8).indices
    rows = torch_npu.npu_moe_token_permute(tokens, chosen.to("npu"), padded_mode=True)[0]
    same("the rows", rows, tokens.cpu()[chosen.flatten()])
