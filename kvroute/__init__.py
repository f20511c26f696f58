"""kvroute's public names. Each is imported on first use, so `import kvroute` loads nothing heavy."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kvroute.dynamo.chat_engine import ModelCardInstanceId as ModelCardInstanceId
    from kvroute.dynamo.chat_engine import ModelDeploymentCard as ModelDeploymentCard
    from kvroute.dynamo.chat_engine import PythonAsyncEngine as PythonAsyncEngine
    from kvroute.dynamo.config import EngineType as EngineType
    from kvroute.dynamo.config import EntrypointArgs as EntrypointArgs
    from kvroute.dynamo.config import KvRouterConfig as KvRouterConfig
    from kvroute.dynamo.config import ModelRuntimeConfig as ModelRuntimeConfig
    from kvroute.dynamo.config import RouterConfig as RouterConfig
    from kvroute.dynamo.config import RouterMode as RouterMode
    from kvroute.dynamo.engine import EngineConfig as EngineConfig
    from kvroute.dynamo.engine import make_engine as make_engine
    from kvroute.dynamo.engine import run_input as run_input
    from kvroute.dynamo.runtime import DistributedRuntime as DistributedRuntime
    from kvroute_worker.blocks.allocator import OutOfBlocksError as OutOfBlocksError
    from kvroute_worker.memory.block_manager import Block as Block
    from kvroute_worker.memory.block_manager import BlockList as BlockList
    from kvroute_worker.memory.block_manager import BlockManager as BlockManager
    from kvroute_worker.memory.block_manager import Layer as Layer
    from kvroute_worker.memory.cache_engine import CacheEngine as CacheEngine
    from kvroute_worker.memory.descriptor import DSSequenceDescriptor as DSSequenceDescriptor
    from kvroute_worker.memory.state_config import DSStateManagerConfig as DSStateManagerConfig
    from kvroute_worker.memory.state_config import KVCacheConfig as KVCacheConfig
    from kvroute_worker.memory.state_config import MemoryConfig as MemoryConfig
    from kvroute_worker.memory.state_manager import DSStateManager as DSStateManager
    from kvroute_worker.memory.state_manager import StateManager as StateManager

_NAMES_BY_MODULE = {
    "kvroute.dynamo.chat_engine": ("ModelCardInstanceId", "ModelDeploymentCard", "PythonAsyncEngine"),
    "kvroute.dynamo.config": (
        "EngineType",
        "EntrypointArgs",
        "KvRouterConfig",
        "ModelRuntimeConfig",
        "RouterConfig",
        "RouterMode",
    ),
    "kvroute.dynamo.engine": ("EngineConfig", "make_engine", "run_input"),
    "kvroute.dynamo.runtime": ("DistributedRuntime",),
    "kvroute_worker.blocks.allocator": ("OutOfBlocksError",),
    "kvroute_worker.memory.block_manager": ("Block", "BlockList", "BlockManager", "Layer"),
    "kvroute_worker.memory.cache_engine": ("CacheEngine",),
    "kvroute_worker.memory.descriptor": ("DSSequenceDescriptor",),
    "kvroute_worker.memory.state_config": ("DSStateManagerConfig", "KVCacheConfig", "MemoryConfig"),
    "kvroute_worker.memory.state_manager": ("DSStateManager", "StateManager"),
}
_MODULES = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}

# Hidden from type checkers, which would otherwise accept any misspelt name.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module 'kvroute' has no attribute {name!r}")
        try:
            return getattr(import_module(_MODULES[name]), name)
        except ModuleNotFoundError as error:
            if error.name != "torch":
                raise
            raise ImportError(
                f"kvroute.{name} needs torch, which is not installed. "
                "Run pip install '.[torch]' in a clone of kvroute."
            ) from None


def __dir__() -> list[str]:
    return sorted(_MODULES)
