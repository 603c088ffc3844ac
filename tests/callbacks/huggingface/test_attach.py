"""What `attach` takes and refuses, and how a trainer behaves around it."""

import pytest
import torch
import transformers as tf

from tests.callbacks.huggingface.projects import Project, assert_same_weights, bert, sentence
from tests.callbacks.huggingface.setups import STREAMS, Averages, calling
from torchstab import Monitor, StabilityWarning, Stopping, Swap, UnsupportedSetupError
from torchstab.callbacks import StabilityMonitor
from torchstab.callbacks.huggingface import attach

pytestmark = [
    pytest.mark.filterwarnings("error::torchstab.StabilityWarning"),
    pytest.mark.filterwarnings("ignore:The held-out loss only tracks"),
]

SWAP = Swap(17, 6)


@pytest.mark.parametrize(
    ("studies", "options", "error", "message"),
    [
        ((), {}, ValueError, "needs a study"),
        ((Monitor,), {}, TypeError, "takes studies such as"),
        (([Monitor()],), {}, TypeError, "takes studies such as"),
        ((Monitor(), Monitor()), {}, ValueError, "Monitor twice"),
        ((Monitor(),), {"mirror": [Averages]}, ValueError, "not among the Trainer's callbacks"),
        ((Monitor(),), {"mirror": [tf.PrinterCallback]}, ValueError, "only once"),
    ],
)
def test_bad_arguments_are_named(studies, options, error, message):
    with pytest.raises(error, match=message):
        attach(Project().build(), *studies, **options)


def test_another_kind_of_trainer_is_pointed_elsewhere():
    with pytest.raises(TypeError, match=r"transformers\.Trainer first"):
        attach(object(), Monitor())


def test_a_lightning_callback_among_the_trainers_says_to_use_attach():
    with pytest.raises((TypeError, UnsupportedSetupError), match="attach"):
        calling(StabilityMonitor).build()


def test_sharding_is_refused_by_name_all_at_once():
    trainer = Project().build()
    trainer.is_deepspeed_enabled = trainer.is_fsdp_enabled = True
    with pytest.raises(UnsupportedSetupError, match=r"(?s)2 problems.*DeepSpeed.*FSDP"):
        attach(trainer, Monitor())


def test_offloaded_weights_are_refused():
    trainer = Project().build()
    trainer.model.classifier.to("meta")
    with pytest.raises(UnsupportedSetupError, match="offloads"):
        attach(trainer, Monitor())


def test_a_loop_of_the_users_own_is_refused():
    class OwnLoop(tf.Trainer):
        def _run_epoch(self, **_):
            self.state.global_step += 1
            self.callback_handler.on_step_end(self.args, self.state, self.control)

    with pytest.raises(UnsupportedSetupError, match="cannot follow OwnLoop"):
        Project(trainer_class=OwnLoop).train(Monitor())


def test_a_callback_that_copies_weights_is_mirrored_from_then_on():
    project, monitor = calling(Averages), Monitor(SWAP)
    assert_same_weights(project.train(monitor).model, project.train().model)
    assert_same_weights(monitor.shadows[0], project.train(swap=SWAP).model)


def test_a_callback_that_reads_the_data_before_training_gets_them_without_the_block():
    class Reads(tf.TrainerCallback):
        def on_train_begin(self, args, state, control, model, train_dataloader, **_):
            model.seen = torch.cat([batch["input_ids"] for batch in train_dataloader])

    stopping = Stopping(block=range(8), patience=100)
    model = calling(Reads).train(stopping, num_train_epochs=1).model
    block = {tuple(sentence(number)["input_ids"]) for number in range(8)}
    models, shadows = (set(map(tuple, m.seen.tolist())) for m in (model, stopping.shadows[0]))
    assert models - shadows == block


def test_a_late_change_on_the_first_process_alone_gives_no_wrong_reading():
    class Shrinks(tf.Trainer):
        def compute_loss(self, model, inputs, **options):
            if self.state.global_step == 8 and self.is_world_process_zero():
                model.classifier.weight.data.mul_(0.5)
            return super().compute_loss(model, inputs, **options)

    monitor = Monitor(Swap(3, 3))
    with pytest.warns(StabilityWarning, match=r"first process.*classifier\.weight"):
        Project(trainer_class=Shrinks).train(monitor)
    assert {value for _, value in monitor.history["stability/parameter_distance"]} == {0.0}


def test_a_shadow_that_runs_out_of_memory_makes_the_trainer_try_a_smaller_batch():
    class CopiesFitFour(tf.Trainer):
        def training_step(self, model, inputs, *more):
            if len(inputs["labels"]) > 4 and not self.is_world_process_zero():
                raise torch.OutOfMemoryError("CUDA out of memory.")
            return super().training_step(model, inputs, *more)

    project = Project(trainer_class=CopiesFitFour, arguments={"per_device_train_batch_size": 5})
    with pytest.raises(torch.OutOfMemoryError) as raised:
        project.train(Monitor(SWAP))
    assert "Lower the batch size" in raised.value.__notes__[0]
    plain = project.train(per_device_train_batch_size=4)
    trainer = project.train(monitor := Monitor(SWAP), auto_find_batch_size=True)
    assert (trainer.state.train_batch_size, trainer.state.global_step) == (
        4,
        plain.state.global_step,
    )
    assert int(next(iter(trainer.optimizer.state.values()))["step"]) == plain.state.global_step
    assert all(monitor.hits)


@pytest.mark.slow
def test_a_callback_that_acts_on_a_later_evaluation_is_named():
    class Reacts(tf.TrainerCallback):
        def on_evaluate(self, args, state, control, model, **_):
            model.classifier.requires_grad_(state.global_step < 8)

    with pytest.warns(StabilityWarning, match=r"mirror=\[Reacts\]"):
        calling(Reacts).train(Monitor(Swap(3, 3)), eval_strategy="steps", eval_steps=4)


def test_further_calls_add_and_replace_studies_and_remove_leaves_no_trace():
    trainer, replaced, stopping = Project().build(), Monitor(), Stopping()
    callback = StabilityMonitor(SWAP)
    before = set(vars(trainer)), set(vars(trainer.callback_handler))
    attach(trainer, replaced, stopping)
    handle = attach(trainer, callback)
    trainer.train()
    assert callback.study.history
    assert stopping.history
    assert not replaced.history
    handle.remove()
    assert not any(callable(vars(trainer)[name]) for name in vars(trainer).keys() - before[0])
    assert set(vars(trainer.callback_handler)) == before[1]


@pytest.mark.slow
def test_a_second_train_goes_on_with_the_same_shadows():
    monitor, project = Monitor(SWAP), Project(parts=lambda: {"optimizer_cls_and_kwargs": SGD})
    trainer = project.train(monitor)
    trainer.train()
    separate = project.train(swap=SWAP)
    separate.train()
    assert_same_weights(monitor.shadows[0], separate.model)


SGD = (torch.optim.SGD, {"lr": 0.1})


@pytest.mark.slow
def test_each_trial_of_a_search_is_a_run_of_its_own():
    optuna = pytest.importorskip("optuna")
    project, monitor = Project(parts=lambda: {"model_init": lambda: bert()}), Monitor(SWAP)
    project.build(monitor, eval_strategy="epoch").hyperparameter_search(
        lambda trial: {"learning_rate": trial.suggest_categorical("learning_rate", [0.03])},
        backend="optuna",
        n_trials=2,
        sampler=optuna.samplers.RandomSampler(0),
    )
    separate = project.train(swap=SWAP, eval_strategy="epoch", learning_rate=0.03)
    assert_same_weights(monitor.shadows[0], separate.model)


@pytest.mark.slow
def test_an_error_reaches_the_user_and_leaves_the_kept_model_and_a_usable_trainer():
    class Fails(tf.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step == 14:
                raise KeyboardInterrupt

    stopping, arguments = Stopping(patience=100), {"lr_scheduler_type": "constant"}
    trainer = calling(Fails).build(stopping, num_train_epochs=3, **arguments)
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    expected = Project().train(max_steps=stopping.best_step, **arguments)
    assert_same_weights(trainer.model, expected.model)
    assert trainer.evaluate([sentence(0)])["eval_loss"] > 0


@pytest.mark.parametrize("name", STREAMS)
def test_a_stream_is_swapped_by_key(name):
    assert_stream_is_swapped(STREAMS[name])


def assert_stream_is_swapped(project):
    monitor = Monitor(SWAP, example_key=lambda row: row["id"])
    assert_same_weights(project.train(monitor).model, project.train().model)
    assert_same_weights(monitor.shadows[0], project.train(swap=SWAP).model)


@pytest.mark.slow
def test_a_callback_that_keeps_an_average_in_a_module_is_mirrored():
    class KeepsAverage(tf.TrainerCallback):
        def __init__(self):
            self.average = torch.nn.Linear(8, 3)

        def on_step_end(self, args, state, control, model, **_):
            self.average.weight.data.lerp_(model.classifier.weight.data, 0.5)

        def on_epoch_end(self, args, state, control, model, **_):
            model.classifier.load_state_dict(self.average.state_dict())

    project, monitor = calling(KeepsAverage), Monitor(SWAP)
    project.train(monitor)
    assert_same_weights(monitor.shadows[0], project.train(swap=SWAP).model)


@pytest.mark.slow
def test_readings_do_not_reach_a_callback_that_changes_training_at_each_log():
    class Decays(tf.TrainerCallback):
        def on_log(self, args, state, control, model, **_):
            model.classifier.weight.data /= 1 + (state.global_step < state.max_steps)

    with pytest.warns(StabilityWarning, match=r"given readings.*mirror=\[Decays\]"):
        calling(Decays).train(Monitor(Swap(3, 3)))
    project, monitor = calling(Decays, mirror=(Decays,)), Monitor(SWAP)
    assert_same_weights(project.train(monitor).model, project.train().model)
    assert_same_weights(monitor.shadows[0], project.train(swap=SWAP).model)
