"""A run with no trainer: one function, called by the model and then by each shadow."""

from contextlib import closing

from torchstab.isolation.surroundings import Surroundings


class Turns:
    def __init__(self, function, *owners, shadows=1, data=()):
        self.function = function
        self.surroundings = Surroundings(function, *owners)
        self.surroundings.include_data(*data)
        self.sandboxes = [self.surroundings.sandbox() for _ in range(shadows)]

    def step(self, *arguments):
        """Each copy gets one argument. Return what each returned, the model first."""
        start = self.surroundings.mark()
        results = [self.function(arguments[0])]
        with self.surroundings.preserve_model_state():
            for sandbox, argument in zip(self.sandboxes, arguments[1:], strict=True):
                with sandbox.turn(start):
                    results.append(self.function(argument))
        return results

    def close(self):
        self.surroundings.close()


def run(function, *steps, **options):
    with closing(Turns(function, shadows=len(steps[0]) - 1, **options)) as turns:
        return [turns.step(*arguments) for arguments in steps]
