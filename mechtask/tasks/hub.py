"""Splits of a dataset on the Hugging Face hub."""

from mechtask.errors import MechtaskError
from mechtask.tasks.rows import Sheet
from mechtask.tasks.spec import HubSpec


def read_hub(hub: HubSpec) -> list[Sheet]:
    raise MechtaskError(f"Cannot load {hub.id} from the hub. Give the rows with --data DIR.")
