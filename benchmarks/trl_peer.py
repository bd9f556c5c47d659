"""TRL's `SFTTrainer` with PEFT, on our batches, learning rates and first LoRA weights.

It has its fastest settings: no activation checkpointing, its fused head, a fused optimizer, loader workers
and no saving. It cannot pack sequences that have images, and Gemma 3 refuses flash attention.
"""

import io
import os
from collections.abc import Callable
from typing import Any

import datasets
import peft
import torch
import trl
from transformers import AutoModelForImageTextToText, TrainerCallback

from medvlfm.builders.image_text import ImageTextSource
from medvlfm.config.pretrained import PretrainedRecipe
from medvlfm.data.dataset import TrainDataset
from medvlfm.data.sample import Sample
from medvlfm.data.sampler import TrainSampler
from medvlfm.data.shards.shard_set import open_split
from medvlfm.distributed.device import plan_execution
from medvlfm.distributed.process_group import Ranks
from medvlfm.models.lora import Lora, lora_layers, peft_state_dict
from medvlfm.models.text.chat import Chat
from medvlfm.training.schedule import learning_rate, total_steps
from medvlfm.utils.modules import repeated_blocks

# On a GPU, few lengths mean few plans of cuDNN.
PADDING_MULTIPLE = 32


def _example(sample: Sample, chat: Chat, recipe: PretrainedRecipe) -> dict[str, Any]:
    """As text, because TRL would also score the line break that follows a turn's stop token."""
    sample.images[0].load().save(file := io.BytesIO(), "PNG", compress_level=1)
    answer, stop = " ".join(sample.targets[0].split()), chat.processor.tokenizer.decode(chat.stop_ids[:1])
    return {
        "image": {"bytes": file.getvalue(), "path": None},
        "prompt": chat.opening(1, sample.prompt or recipe.data.prompt),
        "completion": chat.before_answer + answer + stop,
    }


def with_our_lora(network: Any, recipe: PretrainedRecipe) -> Any:
    with torch.device("meta"):
        shapes = AutoModelForImageTextToText.from_config(network.config)
    torch.manual_seed(recipe.seed)
    Lora(shapes.get_decoder(), lora := recipe.model.lora)
    config = peft.LoraConfig(
        r=lora.rank, lora_alpha=lora.alpha or lora.rank, target_modules=list(lora_layers(shapes))
    )
    # In the network's own precision, as ours. PEFT's default, fp32, is slower.
    model = peft.get_peft_model(network, config, autocast_adapter_dtype=False)
    peft.set_peft_model_state_dict(model, peft_state_dict(shapes))
    return model


def train_with_trl(
    recipe: PretrainedRecipe, data: str, out: str, begin: Callable[[], None], note: Callable[[float], None]
) -> None:
    """It takes PEER_STEPS steps, since later ones take as long. COMPILED_PEER compiles its blocks."""
    settings, execution, source = (
        recipe.train,
        plan_execution(recipe.runtime, Ranks()),
        ImageTextSource(recipe),
    )
    sampler = TrainSampler(TrainDataset([open_split(data, "train")]), recipe, settings.batch_size)
    total, steps = total_steps(settings, sampler.steps_per_epoch), int(os.environ["PEER_STEPS"])
    samples = [sampler.dataset[index.number] for step in range(steps) for index in sampler.share(step)]
    examples = datasets.Dataset.from_list([_example(sample, source.chat, recipe) for sample in samples])
    network = source.network(execution.dtype).to(execution.device)
    blocks = [*repeated_blocks(network.get_decoder()), *repeated_blocks(network.get_encoder("image"))]
    model = with_our_lora(network, recipe)
    for block in blocks if "COMPILED_PEER" in os.environ else ():
        block.compile(dynamic=True)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1, weight_decay=settings.weight_decay, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: learning_rate(settings, step, total))

    class Noting(TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            begin()

        def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
            if "loss" in logs:
                note(logs["loss"])

    micro_batch = min(settings.batch_size, recipe.runtime.micro_batch)
    arguments = trl.SFTConfig(
        out,
        max_steps=steps,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=settings.batch_size // micro_batch,
        train_sampling_strategy="sequential",
        max_grad_norm=settings.clip_norm,
        max_length=None,
        pad_to_multiple_of=PADDING_MULTIPLE if execution.on_gpu else None,
        gradient_checkpointing=False,
        bf16=execution.dtype == torch.bfloat16,
        use_cpu=not execution.on_gpu,
        dataloader_num_workers=execution.workers,
        dataloader_multiprocessing_context="fork" if execution.workers else None,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trl.SFTTrainer(
        model,
        arguments,
        train_dataset=examples.cast_column("image", datasets.Image()),
        processing_class=source.chat.processor,
        optimizers=(optimizer, schedule),
        callbacks=[Noting()],
    ).train()
