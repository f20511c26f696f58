"""The torch engine's settings, apart from the engine so that reading them does not import torch."""

from typing import Annotated, Literal

import msgspec

from kvroute_protocols.options import option


class TorchSettings(msgspec.Struct, frozen=True, kw_only=True):
    """Where the model runs, in which data types, and with how much memory."""

    dtype: Annotated[
        Literal["auto", "float32", "bfloat16", "float16"],
        option("Type of weights and activations. auto is the checkpoint's on a GPU and float32 on a CPU."),
    ] = "auto"
    kv_cache_dtype: Annotated[
        Literal["auto", "int8"],
        option("Type of cached keys and values. auto is --dtype; int8 has a scale per token and head."),
    ] = "auto"
    devices: Annotated[
        str,
        option(
            "Devices that workers take in turn, such as cuda:0,cuda:1. cuda is every GPU; auto is "
            "the same, or the CPU if there is none.",
            min_length=1,
        ),
    ] = "auto"
    torch_backend: Annotated[
        Literal["auto", "cuda", "plain"],
        option("auto is cuda on a GPU: kernels and graphs, if they pass a check. plain starts sooner."),
    ] = "auto"
    kv_memory_share: Annotated[
        float,
        option(
            "Share of a GPU's memory, of what loading the model leaves free, that its workers' pools take. "
            "On a CPU they take a quarter of this share, at most 2 GiB each. --num-gpu-blocks overrides it.",
            gt=0,
            le=1,
        ),
    ] = 0.85
