"""Sorts torch's functions by what they need of a sharded tensor. One that is not listed here gets the whole of it."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from functools import lru_cache
from typing import Any

import torch


class Kind(Enum):
    METADATA = auto()  # It reads no elements, or is meant for this rank's alone.
    BY_TYPE = auto()  # It depends on the exact class, or runs the user's hooks.
    SAME_LAYOUT = auto()  # It copies or casts, which DTensor does with no collective.
    TRANSPOSE = auto()
    RESHAPE = auto()
    POINTWISE = auto()
    FOREACH = auto()
    INDEXED_WRITE = auto()  # An element's new value depends on no other element of the target.
    RANDOM = auto()
    REDUCTION = auto()
    MATMUL = auto()
    STACK = auto()
    OTHER = auto()


_NAMES = {
    Kind.METADATA: """
        __get__ __set__ __delete__ __len__ __dir__ __hash__ __setstate__ size stride dim ndimension numel nelement
        dim_order element_size storage storage_offset storage_type untyped_storage data_ptr const_data_ptr get_device
        has_names result_type requires_grad_ retain_grad detach_ share_memory_ record_stream register_hook
        register_post_accumulate_grad_hook as_subclass _is_view _is_zerotensor _has_compatible_shallow_copy_type
        _clear_non_serializable_cached_data _use_count _typed_storage""",
    Kind.BY_TYPE: "__repr__ __format__ __reduce_ex__ __deepcopy__ backward grad",
    Kind.SAME_LAYOUT: """
        data detach clone contiguous to type type_as cpu cuda pin_memory float double half bfloat16 bool byte char
        short int long cfloat cdouble empty_like zeros_like ones_like full_like new_empty new_empty_strided new_zeros
        new_ones new_full conj resolve_conj resolve_neg view_as_real view_as_complex module_load""",
    Kind.TRANSPOSE: "t T mT H mH transpose permute",
    Kind.RESHAPE: "view reshape flatten ravel unsqueeze",
    # Besides those that torch tags as pointwise.
    Kind.POINTWISE: """
        copy fill zero constant masked_fill where isclose isfinite isreal floor_divide multiply divide subtract
        absolute negative view_as expand_as reshape_as __eq__ __ne__ __and__ __or__ __xor__ __rand__ __ror__ __rxor__
        __iand__ __ior__ __ixor__ __invert__ __rsub__ __rdiv__ __rpow__ __floordiv__ __rfloordiv__ __idiv__""",
    Kind.INDEXED_WRITE: """
        __setitem__ index_put_ index_fill_ index_copy_ index_add_ scatter_ scatter_add_ masked_scatter_ put_
        fill_diagonal_ tril_ triu_""",
    Kind.RANDOM: """
        normal_ uniform_ kaiming_uniform_ bernoulli_ random_ exponential_ log_normal_ cauchy_ geometric_ rand_like
        randn_like randint_like""",
    Kind.REDUCTION: """
        sum nansum mean max min amax amin any all count_nonzero norm linalg_norm linalg_vector_norm""",
    Kind.MATMUL: "mm addmm matmul",
    Kind.STACK: "stack",
}
_KINDS = {name: kind for kind, names in _NAMES.items() for name in names.split()}
_VIEW_PROPERTIES = {"data", "T", "mT", "H", "mH", "real", "imag"}
_OTHER_WRITES = {"__setitem__", "__iand__", "__ior__", "__ixor__", "__idiv__", "all_reduce", "broadcast"}


@dataclass(frozen=True)
class Op:
    func: Callable[..., Any]
    name: str  # An operator's has no overload, and a property that gives a view goes by its own.
    kind: Kind
    writes: bool  # To its first argument.
    is_initializer: bool  # Those of `nn.init` switch gradients off by themselves.

    @staticmethod
    @lru_cache(maxsize=4096)
    def of(func: Callable[..., Any]) -> "Op":
        name = getattr(func, "__name__", "").partition(".")[0]
        if name == "__get__" and func.__self__.__name__ in _VIEW_PROPERTIES:  # type: ignore[attr-defined]
            name = func.__self__.__name__  # type: ignore[attr-defined]
        writes = (name.endswith("_") and not name.endswith("__")) or name in _OTHER_WRITES
        return Op(func, name, _kind_of(name), writes, getattr(func, "__module__", None) == "torch.nn.init")


def _kind_of(name: str) -> Kind:
    if name in _KINDS:
        return _KINDS[name]
    if name.startswith(("_foreach_", "_fused_", "_amp_foreach_")):
        return Kind.FOREACH
    if name.startswith("is_") and name != "is_nonzero":
        return Kind.METADATA
    name = name.removesuffix("_")
    if _KINDS.get(name) is Kind.POINTWISE:
        return Kind.POINTWISE
    packet: Any = None if name.startswith("_") or name == "equal" else getattr(torch.ops.aten, name, None)
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if hasattr(packet, "overloads") else []
    return Kind.POINTWISE if any(torch.Tag.pointwise in each.tags for each in overloads) else Kind.OTHER
