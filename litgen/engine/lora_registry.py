"""The adapters that an engine has loaded, by name. Each has an id, which no other ever takes again."""

from collections.abc import Mapping, Set

from litgen.errors import LitgenError
from litgen.executor.base import Executor
from litgen.lora.reader import Adapter

BASE_MODEL = 0


class LoRARegistry:
    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self.ids: dict[str, int] = {}  # replaced whole, since other threads read it
        self.removed: set[int] = set()  # still loaded for the requests that have them
        self._num_ids = 1

    def id_of(self, name: str | None) -> int:
        lora_id = BASE_MODEL if name is None else self.ids.get(name)
        if lora_id is None:
            raise LitgenError(f"There is no adapter {name!r}. Loaded: {', '.join(self.ids) or 'none'}.")
        return lora_id

    def is_loaded(self, lora_id: int) -> bool:
        return lora_id == BASE_MODEL or lora_id in self.removed or lora_id in self.ids.values()

    def check_name_is_free(self, name: str) -> None:
        if not isinstance(name, str) or not name:
            raise LitgenError(f"An adapter's name must be text, not {name!r}.")
        if name in self.ids:
            raise LitgenError(f"There is already an adapter {name!r}. Remove it first.")

    def add(self, adapters: Mapping[str, Adapter]) -> None:
        for name in adapters:
            self.check_name_is_free(name)
        ids = {name: lora_id for lora_id, name in enumerate(adapters, self._num_ids)}
        added = {ids[name]: adapter for name, adapter in adapters.items()}
        self._executor.update_lora(self._num_ids + len(added), added, set())
        self._num_ids += len(added)
        self.ids = self.ids | ids

    def remove(self, name: str) -> None:
        """Take a name away from new requests. The weights stay until `unload`."""
        self.removed.add(self.id_of(str(name)))
        self.ids = {other: lora_id for other, lora_id in self.ids.items() if other != name}

    def unload(self, lora_ids: Set[int]) -> None:
        self._executor.update_lora(self._num_ids, {}, lora_ids)
        self.removed.difference_update(lora_ids)
