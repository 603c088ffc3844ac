from pathlib import Path

import pytest
import transformers as tf

from tests.callbacks.huggingface.projects import Project, tokenizer
from torchstab import Calibration, Stopping


def test_a_pipeline_gives_the_calibrated_scores_of_the_kept_model():
    trainer = Project(size=48).train(
        stopping := Stopping(), num_train_epochs=4, save_strategy="epoch"
    )
    calibration = Calibration.load(Path(stopping.best_model_path, "calibration.json"))
    assert calibration == stopping.calibration()
    model, words = trainer.model.eval(), tokenizer()
    logits = model(**words("w4 w9 w5", return_tensors="pt")).logits
    calibration.fold_into(model.classifier)
    model.save_pretrained("served")
    scores = tf.pipeline("text-classification", "served", tokenizer=words, top_k=None)("w4 w9 w5")
    found = [each["score"] for each in sorted(scores[0], key=lambda each: each["label"])]
    assert found == pytest.approx(calibration.probabilities(logits)[0].tolist(), abs=1e-5)
    assert found != pytest.approx(logits.softmax(1)[0].tolist(), abs=1e-3)
