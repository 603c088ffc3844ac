"""A griffe extension. A callback gets its study's arguments at run time, which source hides."""

import inspect
import pkgutil

import griffe


class CallbackArguments(griffe.Extension):
    def on_class_members(self, *, cls: griffe.Class, **kwargs: object) -> None:
        if not (cls.path.startswith("torchstab.callbacks.") and cls.name.startswith("Stability")):
            return
        callback = pkgutil.resolve_name(cls.path)
        parameters = [
            griffe.Parameter(
                own.name,
                kind=griffe.ParameterKind[own.kind.name.lower()],
                default=None if own.default is own.empty else repr(own.default),
            )
            for own in inspect.signature(callback.__init__).parameters.values()
        ]
        cls.set_member(
            "__init__", griffe.Function("__init__", parameters=griffe.Parameters(*parameters))
        )
        cls.docstring.value = callback.__doc__
