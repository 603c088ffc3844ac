"""Libraries' quick-starts, tiny and offline.

Each takes the studies to add and a folder, trains, and returns the trained model.
"""

import lightning as L
import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.optim import lightning_harness

QUIET = lightning_harness.QUIET | {"max_epochs": 2}
WORDS = "good bad film plot was very not the a and".split()  # noqa: SIM905


def fitted(module, loader, callbacks):
    L.Trainer(callbacks=callbacks, **QUIET).fit(module, loader)
    return module


def series(count, length):
    """One row for each time of each series."""
    time = np.tile(np.arange(length), count)
    noise = np.random.normal(size=count * length)
    names = np.repeat([f"series {number}" for number in range(count)], length)
    return pd.DataFrame({"name": names, "time": time, "value": np.sin(time / 3) + 0.2 * noise})


def pytorch_forecasting(callbacks, folder):
    from pytorch_forecasting import TemporalFusionTransformer, TimeSeriesDataSet

    dataset = TimeSeriesDataSet(
        series(3, 24),
        time_idx="time",
        target="value",
        group_ids=["name"],
        max_encoder_length=6,
        max_prediction_length=2,
        static_categoricals=["name"],
        time_varying_unknown_reals=["value"],
    )
    model = TemporalFusionTransformer.from_dataset(dataset, hidden_size=4, attention_head_size=1)
    return fitted(model, dataset.to_dataloader(train=True, batch_size=16), callbacks)


def neuralforecast(callbacks, folder, count=16):
    from neuralforecast import NeuralForecast
    from neuralforecast.models import MLP

    frame = series(count, 24).rename(columns={"name": "unique_id", "time": "ds", "value": "y"})
    sizes = {"h": 2, "input_size": 6, "hidden_size": 8, "batch_size": 4, "max_steps": 12}
    model = MLP(**sizes, callbacks=callbacks, **lightning_harness.QUIET)
    forecast = NeuralForecast([model], freq=1)
    forecast.fit(frame)
    return forecast.models[0]


def darts(callbacks, folder):
    from darts import TimeSeries
    from darts.models import NBEATSModel

    options = {"callbacks": callbacks, "accelerator": "cpu", "enable_progress_bar": False}
    sizes = {"num_stacks": 1, "num_layers": 2, "layer_widths": 8, "batch_size": 16, "n_epochs": 2}
    model = NBEATSModel(6, 2, **sizes, random_state=0, work_dir=folder, pl_trainer_kwargs=options)
    model.fit(TimeSeries.from_values(series(1, 72)["value"].to_numpy(np.float32)))
    assert len(model.predict(2)) == 2
    return model.model


def scvi_tools(callbacks, folder):
    import scvi

    scvi.settings.seed = 0
    cells = scvi.data.synthetic_iid(batch_size=32, n_genes=10)
    scvi.model.SCVI.setup_anndata(cells, batch_key="batch")
    model = scvi.model.SCVI(cells, n_hidden=8, n_latent=2)
    model.train(2, "cpu", batch_size=16, callbacks=callbacks, enable_progress_bar=False)
    return model.module


class Segmenter(L.LightningModule):
    def __init__(self, network, criterion):
        super().__init__()
        self.network, self.criterion = network, criterion

    def forward(self, images):
        return self.network(images)

    def training_step(self, batch, batch_idx):
        return self.criterion(self(batch["image"]), batch["mask"])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 1e-3)


def masked_images(channels, size):
    images = torch.randn(16, channels, size, size)
    return [{"image": image, "mask": (image[:1] > 0).float()} for image in images]


def monai(callbacks, folder):
    from monai import data, losses, networks, transforms

    steps = [
        transforms.RandSpatialCropd(["image", "mask"], 8),
        transforms.RandFlipd(["image", "mask"], prob=0.5),
    ]
    augment = transforms.Compose(steps).set_random_state(0)
    dataset = data.CacheDataset(masked_images(1, 12), augment, progress=False)
    network = networks.nets.UNet(2, 1, 1, channels=(4, 8), strides=(2,))
    loader = data.ThreadDataLoader(dataset, batch_size=4, shuffle=True)
    return fitted(Segmenter(network, losses.DiceLoss(sigmoid=True)), loader, callbacks)


def segmentation_models(callbacks, folder):
    import segmentation_models_pytorch as smp

    network = smp.Unet("tu-test_resnet", 3, encoder_weights=None, decoder_channels=(8, 8, 8))
    loader = DataLoader(masked_images(3, 16), 4, shuffle=True)
    return fitted(Segmenter(network, smp.losses.DiceLoss("binary")), loader, callbacks)


def lightly(callbacks, folder):
    from lightly.data import LightlyDataset
    from lightly.loss import NTXentLoss
    from lightly.models.modules import SimCLRProjectionHead
    from lightly.transforms import SimCLRTransform
    from PIL import Image

    class SimCLR(Segmenter):
        def training_step(self, batch, batch_idx):
            return self.criterion(*map(self, batch[0]))

    for number, pixels in enumerate(np.random.randint(256, size=(24, 12, 12, 3), dtype=np.uint8)):
        Image.fromarray(pixels).save(folder / f"{number}.png")
    dataset = LightlyDataset(str(folder), SimCLRTransform(input_size=8, gaussian_blur=0.0))
    network = nn.Sequential(nn.Conv2d(3, 2, 3), nn.Flatten(), SimCLRProjectionHead(72, 8, 4))
    loader = DataLoader(dataset, 8, shuffle=True, drop_last=True)
    return fitted(SimCLR(network, NTXentLoss()), loader, callbacks)


def torch_geometric(callbacks, folder):
    from torch_geometric.data.lightning import LightningDataset
    from torch_geometric.datasets import FakeDataset
    from torch_geometric.nn import GIN, global_mean_pool

    class GraphClassifier(Segmenter):
        def training_step(self, graphs, batch_idx):
            logits = global_mean_pool(self.network(graphs.x, graphs.edge_index), graphs.batch)
            return self.criterion(logits, graphs.y)

    graphs = FakeDataset(32, avg_num_nodes=8, avg_degree=2, num_channels=4, num_classes=2)
    model = GraphClassifier(GIN(4, 8, 2, out_channels=2, dropout=0.1), F.cross_entropy)
    return fitted(model, LightningDataset(graphs, batch_size=8), callbacks)


def timm(callbacks, folder):
    import timm
    from timm.data import Mixup
    from timm.loss import SoftTargetCrossEntropy
    from timm.optim import create_optimizer_v2

    class Classifier(Segmenter):
        mixup = Mixup(num_classes=3)

        def training_step(self, batch, batch_idx):
            images, targets = self.mixup(*batch)
            return self.criterion(self(images), targets)

        def configure_optimizers(self):
            return create_optimizer_v2(self.network, "lamb", 1e-2, weight_decay=0.05)

    dataset = TensorDataset(torch.randn(24, 3, 16, 16), torch.arange(24) % 3)
    network = timm.create_model("test_resnet", num_classes=3, drop_path_rate=0.1)
    loader = DataLoader(dataset, 4, shuffle=True)
    return fitted(Classifier(network, SoftTargetCrossEntropy()), loader, callbacks)


def sentences(count=24):
    return [" ".join(np.random.choice(WORDS, np.random.randint(4, 9))) for _ in range(count)]


def tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    vocabulary = {word: number for number, word in enumerate(["[PAD]", "[UNK]", "[END]", *WORDS])}
    words = Tokenizer(models.WordLevel(vocabulary, "[UNK]"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    special = {"pad_token": "[PAD]", "unk_token": "[UNK]", "eos_token": "[END]"}
    return PreTrainedTokenizerFast(tokenizer_object=words, model_max_length=16, **special)


def sizes():
    widths = {"vocab_size": 13, "hidden_size": 8, "intermediate_size": 8}
    return widths | {"num_hidden_layers": 1, "num_attention_heads": 2}


def arguments(folder):
    quiet = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
    short = {"num_train_epochs": 2, "per_device_train_batch_size": 8, "learning_rate": 1e-2}
    return {"output_dir": folder / "out"} | quiet | short


def trained(trainer, studies):
    from torchstab.callbacks.huggingface import attach

    if studies:
        attach(trainer, *studies)
    trainer.train()
    return trainer.model


def peft(studies, folder):
    import transformers as tf
    from datasets import Dataset
    from peft import LoraConfig, get_peft_model

    model = tf.BertForSequenceClassification(tf.BertConfig(**sizes()))
    model = get_peft_model(model, LoraConfig(task_type="SEQ_CLS", r=2, lora_dropout=0.1))
    texts, words = sentences(), tokenizer()
    dataset = Dataset.from_dict({"text": texts, "label": [int("good" in text) for text in texts]})
    dataset = dataset.map(lambda row: words(row["text"]))
    options = tf.TrainingArguments(**arguments(folder))
    return trained(
        tf.Trainer(model, options, train_dataset=dataset, processing_class=words), studies
    )


def trl(studies, folder):
    import transformers as tf
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    model = tf.LlamaForCausalLM(tf.LlamaConfig(**sizes()))
    options = SFTConfig(**arguments(folder), bf16=False)
    dataset = Dataset.from_dict({"text": sentences()})
    trainer = SFTTrainer(model, options, train_dataset=dataset, processing_class=tokenizer())
    return trained(trainer, studies)


def sentence_transformers(studies, folder):
    import sentence_transformers as st
    import transformers as tf
    from datasets import Dataset
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    tf.BertModel(tf.BertConfig(**sizes())).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    model = st.SentenceTransformer(str(folder), device="cpu")
    trainer = st.SentenceTransformerTrainer(
        model,
        st.SentenceTransformerTrainingArguments(**arguments(folder)),
        Dataset.from_dict({"anchor": sentences(), "positive": sentences()}),
        loss=MultipleNegativesRankingLoss(model),
    )
    return trained(trainer, studies)


ON_LIGHTNING = [
    pytorch_forecasting,
    neuralforecast,
    darts,
    scvi_tools,
    monai,
    segmentation_models,
    lightly,
    torch_geometric,
    timm,
]
ON_TRANSFORMERS = [peft, trl, sentence_transformers]
