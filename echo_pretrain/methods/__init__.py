"""Pretraining methods. Each holds its config, its networks and its losses."""

from pkgutil import resolve_name

from echo_pretrain.methods.base import Method
from shards.errors import UserError

SHIPPED = {
    "edmae": "echo_pretrain.methods.edmae:EDMAE",
    "cardiacnet": "echo_pretrain.methods.cardiacnet:CardiacNet",
    "finetune": "echo_pretrain.downstream.supervised:Supervised",
}


def find_method(name: str) -> type[Method]:
    """The class behind `method.name`: a shipped name, or `module:Class`."""
    remedy = f"Set method.name to {', '.join(SHIPPED)}, or module:Class with the module on PYTHONPATH."
    try:
        found = resolve_name(SHIPPED.get(name.lower(), name))
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(f"There is no method '{name}' ({error}). {remedy}") from None
    if not (isinstance(found, type) and issubclass(found, Method)):
        raise UserError(f"{name} is not a subclass of Method. {remedy}")
    return found
