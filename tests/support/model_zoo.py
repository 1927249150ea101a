"""Exports widely deployed models to ONNX, with sample inputs, into $CONVD_MODEL_CACHE.

A model's identifier is NAME.VARIANT. Its directory holds model.onnx, and for each sample N
inputs-N.npz and expected-N.npz, which has ONNX Runtime's outputs. As a script, this exports the
models that match the given patterns, or all of them.
"""

import fnmatch
import functools
import os
import shutil
import sys
import traceback
import warnings
from unittest import mock

import numpy as np
import onnx
import onnxruntime
import timm
import torch
import torch_models
from onnx_node_cases import CACHE_DIRECTORY
from torch import nn

EXPORTERS = ["torchscript", "dynamo"]
MINILM_FILES = ["model", "model_quantized"]
RESNET_VARIANTS = ["float16", "qdq", "qoperator", "dynamic"]
TIMM_ARCHITECTURES = [
    "deit_tiny_distilled_patch16_224",
    "cait_xxs24_224",
    "coat_lite_tiny",
    "convit_tiny",
    "crossvit_tiny_240",
    "edgenext_xx_small",
    "efficientformerv2_s0",
    "efficientvit_b0",
    "fastvit_t8",
    "focalnet_tiny_srf",
    "ghostnetv2_100",
    "gmlp_ti16_224",
    "inception_next_atto",
    "lcnet_050",
    "levit_128s",
    "maxvit_pico_rw_256",
    "mixnet_s",
    "mobilevit_xxs",
    "mobilevitv2_050",
    "nf_regnet_b0",
    "pit_ti_224",
    "poolformerv2_s12",
    "pvt_v2_b0",
    "repvit_m0_9",
    "resnest14d",
    "rexnet_100",
    "skresnet18",
    "tiny_vit_5m_224",
    "xcit_nano_12_p16_224",
    "convnextv2_atto",
]


class Adapter(nn.Module):
    """Calls `function(network, *inputs)`, which returns a tensor or a tuple of them."""

    def __init__(self, network, function):
        super().__init__()
        self.network, self.function = network, function

    def forward(self, *inputs):
        return self.function(self.network, *inputs)


def load_pretrained(class_name, repository):
    import transformers

    return getattr(transformers, class_name).from_pretrained(repository)


def make_image_samples(size):
    images = torch.from_numpy(torch_models.load_sample_images(size))
    return [{"image": images[:2]}, {"image": images[2:3]}]


def make_token_samples(names):
    samples = []
    for batch, length in ((2, 24), (1, 9), (3, 128)):
        mask = torch.ones(batch, length, dtype=torch.int64)
        mask[1:, length // 2 :] = 0
        tensors = (torch.randint(1000, 30000, (batch, length)) * mask, mask, 0 * mask)
        samples.append(dict(zip(names, tensors, strict=False)))
    return samples


# Each builder returns a network, its samples, and the dynamic axes of its inputs besides the batch.


def build_vit():
    network = load_pretrained("ViTForImageClassification", "google/vit-base-patch16-224")
    return Adapter(network, lambda vit, x: vit(x).logits), make_image_samples(224), ()


def build_whisper_encoder():
    encoder = load_pretrained("WhisperModel", "openai/whisper-tiny").encoder
    samples = [{"features": torch.randn(batch, 80, 3000) / 2} for batch in (2, 1)]
    return Adapter(encoder, lambda encoder, x: encoder(x).last_hidden_state), samples, ()


def build_distilbert():
    network = load_pretrained("DistilBertModel", "distilbert/distilbert-base-uncased")
    adapter = Adapter(network, lambda bert, ids, mask: bert(ids, mask).last_hidden_state)
    return adapter, make_token_samples(["input_ids", "attention_mask"]), (1,)


def build_dinov2():
    network = load_pretrained("Dinov2Model", "facebook/dinov2-small")
    return Adapter(network, lambda dino, x: dino(x)[:2]), make_image_samples(224), ()


def build_detr():
    network = load_pretrained("DetrForObjectDetection", "facebook/detr-resnet-50")
    return Adapter(network, lambda detr, x: detr(x)[:2]), make_image_samples(256), ()


def build_wav2vec2():
    network = load_pretrained("Wav2Vec2ForCTC", "facebook/wav2vec2-base-960h")
    samples = [{"audio": torch.randn(shape)} for shape in ((2, 16000), (1, 24001))]
    return Adapter(network, lambda wav2vec, x: wav2vec(x).logits), samples, (1,)


def build_timm_model(architecture):
    network = timm.create_model(architecture)
    size = network.default_cfg["input_size"][-1]
    if not network.default_cfg.get("fixed_input_size") and "levit" not in architecture:
        size = 128
    samples = [{"image": torch.randn(batch, 3, size, size)} for batch in (2, 1)]
    torch_models.randomize_normalization(network, torch.randn(8, 3, size, size))
    return network, samples, ()


def build_ssdlite():
    from torchvision import ops
    from torchvision.models import detection

    network = detection.ssdlite320_mobilenet_v3_large(weights_backbone=None, num_classes=6)
    samples = [{"image": sample["image"][:1] / 5 + 0.5} for sample in make_image_samples(320)]
    calibration = Adapter(network, lambda ssd, x: ssd.head(list(ssd.backbone(x).values())))
    torch_models.randomize_normalization(calibration, torch.rand(8, 3, 320, 320) * 2 - 1)
    network.detections_per_img = 20

    def suppress_per_class(boxes, scores, labels, threshold):
        return ops.nms(boxes + 321 * labels[:, None], scores, threshold)

    def detect_objects(ssd, image):
        # torch.export cannot trace batched_nms, which branches on the number of boxes.
        replacement = suppress_per_class if torch.compiler.is_exporting() else ops.batched_nms
        with mock.patch.object(ops.boxes, "batched_nms", replacement):
            return tuple(ssd([image[0]])[0].values())

    # The post-processing loops over the images, so both exporters fix the batch size.
    return Adapter(network, detect_objects), samples, None


class Detector(nn.Module):
    """A YOLO-style detector that takes 8-bit images, and returns its 20 best boxes."""

    def __init__(self):
        super().__init__()

        def make_block(inputs, outputs, stride):
            convolution = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
            return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.SiLU())

        self.stem = nn.Sequential(make_block(3, 8, 2), make_block(8, 16, 2), make_block(16, 16, 2))
        self.down, self.merge = make_block(16, 32, 2), make_block(80, 16, 1)
        self.heads = nn.ModuleList(nn.Conv2d(channels, 4 * 8 + 5, 1) for channels in (16, 64))

    def decode_level(self, features, stride):
        height, width = features.shape[2:]
        rows, columns = torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
        centers = torch.stack([columns, rows]).flatten(1) + 0.5
        bins, logits = features.flatten(2).split([32, 5], 1)
        distances = (bins.unflatten(1, (4, 8)).softmax(2) * torch.arange(8.0)[:, None]).sum(2)
        corners = torch.cat([centers - distances[:, :2], centers + distances[:, 2:]], 1)
        return torch.cat([corners * stride, logits.sigmoid()], 1)

    def forward(self, image):
        fine = self.stem(image.permute(0, 3, 1, 2).float() / 255)
        coarse = self.down(fine)
        coarse = torch.cat([coarse, nn.functional.max_pool2d(coarse, 5, 1, 2)], 1)
        fine = self.merge(torch.cat([fine, nn.functional.interpolate(coarse, scale_factor=2)], 1))
        levels = map(self.decode_level, (self.heads[0](fine), self.heads[1](coarse)), (8, 16))
        boxes, class_scores = torch.cat(list(levels), 2).transpose(1, 2).split([4, 5], 2)
        best_scores, labels = class_scores.max(2)
        scores, indices = best_scores.topk(20)
        return (
            boxes.gather(1, indices[..., None].expand(-1, -1, 4)),
            scores,
            labels.gather(1, indices),
        )


def build_detector():
    shapes = ((2, 96, 128, 3), (1, 160, 64, 3), (3, 64, 64, 3))
    samples = [{"image": torch.randint(256, shape, dtype=torch.uint8)} for shape in shapes]
    network = Detector()
    torch_models.randomize_normalization(network, samples[0]["image"])
    return network, samples, (1, 2)


def build_segmenter():
    from torchvision.models import segmentation

    network = segmentation.lraspp_mobilenet_v3_large(weights_backbone=None)
    torch_models.randomize_normalization(network, torch.randn(4, 3, 128, 128))

    def compute_labels(network, image):
        logits = network(image)["out"]
        return logits, logits.argmax(1)

    samples = [{"image": torch.randn(shape)} for shape in ((2, 3, 96, 128), (1, 3, 65, 81))]
    return Adapter(network, compute_labels), samples, (2, 3)


def build_diffusion_unet():
    import diffusers

    network = diffusers.UNet2DModel(
        layers_per_block=1,
        block_out_channels=(32, 64),
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
    )
    samples = [
        {"sample": torch.randn(batch, 3, 32, 32), "timestep": torch.randint(1000, (batch,))}
        for batch in (2, 1)
    ]
    return Adapter(network, lambda unet, x, step: unet(x, step).sample), samples, ()


BUILDERS = {
    "vit": build_vit,
    "whisper_encoder": build_whisper_encoder,
    "distilbert": build_distilbert,
    "resnet50": lambda: (torch_models.build_model("resnet50"), make_image_samples(224), ()),
    "ssdlite": build_ssdlite,
    "detector": build_detector,
    "segmenter": build_segmenter,
    "diffusion_unet": build_diffusion_unet,
    "swin": lambda: build_timm_model("swin_tiny_patch4_window7_224"),
    "dinov2": build_dinov2,
    "detr": build_detr,
    "wav2vec2": build_wav2vec2,
}


def list_identifiers():
    identifiers = [f"minilm.{name}" for name in MINILM_FILES]
    for name in BUILDERS:
        variants = EXPORTERS + (RESNET_VARIANTS if name == "resnet50" else [])
        identifiers += [f"{name}.{variant}" for variant in variants]
    return identifiers + [f"{name}.{EXPORTERS[i % 2]}" for i, name in enumerate(TIMM_ARCHITECTURES)]


def get_float32_identifier(identifier):
    """Returns the float32 original of a half-precision or quantized model, or else None."""
    name, variant = identifier.split(".")
    if variant in (*EXPORTERS, "model"):
        return None
    return "minilm.model" if name == "minilm" else f"{name}.torchscript"


@functools.lru_cache(maxsize=1)
def build_network(name):
    torch.manual_seed(1)
    network, samples, axes = BUILDERS[name]() if name in BUILDERS else build_timm_model(name)
    return network.eval(), samples, axes


def export_network(network, sample, extra_axes, path, dynamo):
    options = {}
    if extra_axes is not None:
        axes = [(0, *extra_axes) if x.ndim > 1 else (0,) for x in sample.values()]
        if dynamo:
            shapes = tuple(dict.fromkeys(each, torch.export.Dim.DYNAMIC) for each in axes)
            options["dynamic_shapes"] = (shapes,) if isinstance(network, Adapter) else shapes
        else:
            names = [{axis: f"axis{axis}" if axis else "batch" for axis in each} for each in axes]
            options["dynamic_axes"] = dict(zip(sample, names, strict=True))
    if dynamo:
        options.update(verbose=False, external_data=False)
    inputs = tuple(sample.values())
    torch.onnx.export(network, inputs, path, input_names=list(sample), dynamo=dynamo, **options)


def quantize_model(source, path, variant, samples):
    from onnxruntime import quantization

    class CalibrationReader(quantization.CalibrationDataReader):
        remaining = iter(samples)

        def get_next(self):
            return next(self.remaining, None)

    if variant == "dynamic":
        quantization.quantize_dynamic(source, path, weight_type=quantization.QuantType.QUInt8)
    elif variant == "qdq":
        quantization.quantize_static(source, path, CalibrationReader(), per_channel=True)
    else:
        quantization.quantize_static(
            source,
            path,
            CalibrationReader(),
            quantization.QuantFormat.QOperator,
            activation_type=quantization.QuantType.QUInt8,
        )


def convert_samples(samples):
    return [{name: x.numpy() for name, x in sample.items()} for sample in samples]


def write_model(identifier, path):
    """Writes the model to `path`, and returns its samples."""
    name, variant = identifier.split(".")
    if name == "minilm":
        from huggingface_hub import hf_hub_download

        shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{variant}.onnx"), path)
        torch.manual_seed(1)
        return convert_samples(
            make_token_samples(["input_ids", "attention_mask", "token_type_ids"])
        )
    network, samples, axes = build_network(name)
    if variant in EXPORTERS:
        export_network(network, samples[0], axes, path, variant == "dynamo")
        return convert_samples(samples)
    source = get_model_directory(get_float32_identifier(identifier)) / "model.onnx"
    if variant == "float16":
        from onnxruntime.transformers.float16 import convert_float_to_float16

        onnx.save(convert_float_to_float16(onnx.load(source), keep_io_types=False), path)
        return convert_samples([{"image": sample["image"].half()} for sample in samples])
    quantize_model(source, path, variant, convert_samples(samples))
    return convert_samples(samples)


def get_model_directory(identifier):
    """Returns the model's directory in the cache, after exporting the model if it is missing."""
    directory = CACHE_DIRECTORY / identifier
    if directory.exists():
        return directory
    staging = CACHE_DIRECTORY / f".{identifier}.{os.getpid()}"
    staging.mkdir(parents=True)
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            samples = write_model(identifier, staging / "model.onnx")
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
        session = onnxruntime.InferenceSession(staging / "model.onnx", options)
        for index, sample in enumerate(samples):
            np.savez(staging / f"inputs-{index}.npz", **sample)
            np.savez(staging / f"expected-{index}.npz", *session.run(None, sample))
        staging.rename(directory)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    return directory


def main(patterns):
    failure_count = 0
    for pattern in patterns:
        for identifier in fnmatch.filter(list_identifiers(), pattern):
            try:
                print(get_model_directory(identifier), flush=True)
            except Exception:
                print(f"cannot export {identifier}: {traceback.format_exc()}", flush=True)
                failure_count += 1
    return failure_count > 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or ["*"]))
