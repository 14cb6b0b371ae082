"""The adapters that an engine has loaded, by name. Each has a slot, which no other ever takes again."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from litgen.errors import LitgenError
from litgen.lora.reader import Adapter
from litgen.ops.memory import writing_weights


class Adapters:
    def __init__(self, prepare: Callable[..., Callable[[], None]]) -> None:
        self._prepare = prepare
        self.slots: dict[str, int] = {}
        self.leaving: set[int] = set()  # removed, but still loaded for the requests that have them
        self._count = 1  # slot 0 is the base model

    def slot_of(self, name: str | None) -> int:
        slot = 0 if name is None else self.slots.get(name)
        if slot is None:
            raise LitgenError(f"There is no adapter {name!r}. Loaded: {', '.join(self.slots) or 'none'}.")
        return slot

    def check_free(self, name: str) -> None:
        if not isinstance(name, str) or not name:
            raise LitgenError(f"An adapter's name must be text, not {name!r}.")
        if name in self.slots:
            raise LitgenError(f"There is already an adapter {name!r}. Remove it first.")

    def add(self, model: Any, adapters: Mapping[str, Adapter]) -> None:
        for name in adapters:
            self.check_free(name)
        slots = {name: slot for slot, name in enumerate(adapters, self._count)}
        self._prepared(model, len(adapters), {slots[name]: adapter for name, adapter in adapters.items()}, set())()
        self.slots, self._count = self.slots | slots, self._count + len(adapters)

    def remove(self, name: str) -> None:
        self.leaving.add(self.slot_of(str(name)))
        self.slots = {other: slot for other, slot in self.slots.items() if other != name}

    def unload(self, model: Any, slots: Iterable[int]) -> None:
        if slots := set(slots):
            self._prepared(model, 0, {}, slots)()
            self.leaving -= slots

    def _prepared(self, model: Any, more: int, added: Mapping[int, Adapter], removed: set[int]) -> Callable[[], None]:
        with writing_weights("Remove another adapter, or lower max_memory."):
            return self._prepare(model, self._count + more, added, removed)
