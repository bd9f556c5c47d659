"""Faster products with matrices that never change: laid out once for the CPU, or rounded to FP8."""

from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

Kind = Literal["packed", "fp8"]

FP8 = torch.float8_e4m3fn
FP8_LARGEST = torch.finfo(FP8).max
FP8_MULTIPLE = 16
TYPICAL_ROWS = 256


def to_fp8(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Each row gets its own scale, so that no token's result depends on the others in its batch."""
    scales = rows.abs().amax(-1, keepdim=True).float().clamp(min=1e-30) / FP8_LARGEST
    return (rows.float() / scales).clamp(-FP8_LARGEST, FP8_LARGEST).to(FP8), scales


def fp8_kernel(rows: Tensor, matrix: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    rounded, row_scales = to_fp8(rows)
    return torch._scaled_mm(rounded, matrix.T, row_scales, scales.T, bias=bias, out_dtype=rows.dtype)


def fp8_emulation(rows: Tensor, matrix: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    """The same rounding, without the speed. bf16 holds every FP8 value."""
    rounded, row_scales = to_fp8(rows)
    result = F.linear(rounded.to(rows.dtype), matrix) * row_scales * scales.T
    return (result if bias is None else result + bias).to(rows.dtype)


def _prepare(weight: Tensor, kind: Kind) -> tuple[Tensor, Tensor | None]:
    if kind == "packed":
        return torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), TYPICAL_ROWS), None
    matrix, scales = to_fp8(weight.contiguous())
    has_kernel = (
        weight.is_cuda and weight.dtype == torch.bfloat16 and torch.cuda.get_device_capability() >= (8, 9)
    )
    return matrix if has_kernel else matrix.to(weight.dtype), scales


def _multiply(values: Tensor, matrix: Tensor, scales: Tensor | None, bias: Tensor | None) -> Tensor:
    if scales is None:
        return torch.ops.mkldnn._linear_pointwise(values, matrix, bias, "none", [], "")
    product = fp8_kernel if matrix.dtype == FP8 else fp8_emulation
    rows = values.reshape(-1, values.shape[-1]).contiguous()
    return product(rows, matrix, scales, bias).unflatten(0, values.shape[:-1])


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        values: Tensor,
        bias: Any,
        matrix: Tensor,
        scales: Any,
        transposed: Any,
        transposed_scales: Any,
    ) -> Tensor:
        ctx.save_for_backward(transposed, transposed_scales)
        return _multiply(values, matrix, scales, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        transposed, scales = ctx.saved_tensors
        return _multiply(gradient, transposed, scales, None), None, None, None, None, None


class _FrozenLinear(nn.Module):
    """It keeps the original `weight`, which some architectures read directly."""

    def __init__(self, original: Any, weight: Tensor, kind: Kind, backward: bool) -> None:
        super().__init__()
        self.weight, self.bias = original.weight, original.bias
        prepared = (*_prepare(weight, kind), *(_prepare(weight.T, kind) if backward else (None, None)))
        self.matrix, self.scales, self.transposed, self.transposed_scales = prepared

    def forward(self, values: Tensor) -> Tensor:
        return _Product.apply(
            values, self.bias, self.matrix, self.scales, self.transposed, self.transposed_scales
        )


def replace_products(network: nn.Module, kind: Kind, *, backward: bool) -> None:
    """`backward` says whether gradients will pass through it."""
    for parent in list(network.modules()):
        for name, child in parent.named_children():
            stores_transposed = type(child).__name__ == "Conv1D"  # GPT-2's linear layer.
            if type(child) is nn.Linear or stores_transposed:
                weight = child.get_parameter("weight").detach()
                if kind != "fp8" or not any(size % FP8_MULTIPLE for size in weight.shape):
                    matrix = weight.T if stores_transposed else weight
                    setattr(parent, name, _FrozenLinear(child, matrix, kind, backward))


def can_pack(device: torch.device, dtype: torch.dtype) -> bool:
    """oneDNN on weights that are laid out once is faster than laying them out at each call."""
    if device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return False
    return dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported()
