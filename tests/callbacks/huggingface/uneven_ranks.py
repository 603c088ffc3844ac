"""Shadows whose batches differ in size between two processes. `ddp_job.py` runs this check."""

from functools import partial

import torch
import transformers as tf

from tests.callbacks.huggingface.projects import Project, bert, gpt2, sentence, text
from tests.shadows.test_sizing import REMAINING, Leaving


class InOrder(tf.Trainer):
    def _get_train_sampler(self, dataset):
        return torch.utils.data.SequentialSampler(dataset)


def classifier():
    model = bert(hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    model.accepts_loss_kwargs = False  # Else the Trainer multiplies its loss by the processes.
    return model


PLAIN_SGD = {"optim": "sgd", "lr_scheduler_type": "constant", "max_grad_norm": 0}
# The first averages over its own rows, and the second over the tokens of all processes.
MODELS = {
    sentence: classifier,
    text: partial(gpt2, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0),
}


def assert_trainer_trains_on_the_remaining_examples():
    for example, make in MODELS.items():
        project = Project(make, example, trainer_class=InOrder, arguments=PLAIN_SGD, size=24)
        study = Leaving()
        project.train(study, ddp_backend="gloo", learning_rate=0.5)
        tf.set_seed(0)
        model = make()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
        for rows in REMAINING * 2:
            optimizer.zero_grad()
            model(**tf.default_data_collator(list(map(example, rows)))).loss.backward()
            optimizer.step()
        torch.testing.assert_close(study.shadows[0].state_dict(), model.state_dict())
