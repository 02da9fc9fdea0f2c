"""Faster linear layers for decoding on a CPU."""

import torch
from torch import Tensor, nn

_FEW_ROWS = range(4, 129)


class _WeightFirstLinear(nn.Linear):
    """For a few rows, BLAS computes `W @ x.T` faster than `x @ W.T`, for which it repacks the weights each time."""

    def forward(self, input: Tensor) -> Tensor:
        rows_NI = input.reshape(-1, self.in_features)
        if len(rows_NI) not in _FEW_ROWS:
            return super().forward(input)
        output_NO = torch.mm(self.weight, rows_NI.T).T.contiguous()
        if self.bias is not None:
            output_NO += self.bias
        return output_NO.view(*input.shape[:-1], self.out_features)


def speed_up_linear_layers(model: nn.Module) -> None:
    """The layers keep their parameters, so weights stay tied and can still be swapped in place."""
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = _WeightFirstLinear
