"""Train a small diffusers UNet to draw stripes: an Accelerate loop in bf16, with a moving average.

    torchrun --standalone --nproc-per-node 2 diffusion.py

The same command resumes an interrupted run, on any number of ranks that divides the batch.
"""

import argparse
from pathlib import Path

import torch
from accelerate.utils import DataLoaderConfiguration, set_seed
from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel
from diffusers.training_utils import EMAModel
from torch.utils.data import DataLoader

from shardwise.integrations.accelerate import Accelerator  # in place of accelerate.Accelerator

parser = argparse.ArgumentParser()
parser.add_argument("--output", type=Path, default="run")
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--images", type=int, default=96)
parser.add_argument("--precision", default="bf16")
options = parser.parse_args()

accelerator = Accelerator(
    mixed_precision=options.precision,
    dataloader_config=DataLoaderConfiguration(split_batches=True, use_seedable_sampler=True),
)
set_seed(0)
unet = UNet2DModel(
    sample_size=8,
    in_channels=1,
    out_channels=1,
    layers_per_block=1,
    block_out_channels=(8, 16),
    norm_num_groups=4,
    down_block_types=("DownBlock2D", "DownBlock2D"),
    up_block_types=("UpBlock2D", "UpBlock2D"),
)
ema = EMAModel(unet.parameters(), model_cls=UNet2DModel, model_config=unet.config)
noising = DDPMScheduler(num_train_timesteps=100)
images = torch.randn(options.images, 1, 1, 8).sign().expand(-1, 1, 8, 8)
optimizer = torch.optim.AdamW(unet.parameters(), lr=2e-3, eps=1e-4)
loader = DataLoader(images, batch_size=12, shuffle=True)


def save_hook(models, weights, folder):
    if accelerator.is_main_process:
        ema.save_pretrained(f"{folder}/unet_ema")
        models[0].save_pretrained(f"{folder}/unet")
        weights.pop()


def load_hook(models, folder):
    ema.load_state_dict(EMAModel.from_pretrained(f"{folder}/unet_ema", UNet2DModel).state_dict())
    models.pop().load_state_dict(UNet2DModel.from_pretrained(f"{folder}/unet").state_dict())


accelerator.register_save_state_pre_hook(save_hook)
accelerator.register_load_state_pre_hook(load_hook)
unet, optimizer, loader = accelerator.prepare(unet, optimizer, loader)
latest = options.output / "latest"
done = int(latest.read_text()) if latest.exists() else 0
if done:
    accelerator.load_state(options.output / f"epoch-{done}")
ema.to(accelerator.device)

losses = []
for epoch in range(done, options.epochs):
    loader.set_epoch(epoch)
    torch.manual_seed(epoch * accelerator.num_processes + accelerator.process_index)
    for clean in loader:
        with accelerator.accumulate(unet):
            noise = torch.randn_like(clean)
            times = torch.randint(100, (len(clean),), device=clean.device)
            predicted = unet(noising.add_noise(clean, noise, times), times).sample
            loss = torch.nn.functional.mse_loss(predicted, noise)
            accelerator.backward(loss)
            accelerator.clip_grad_norm_(unet.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        ema.step(unet.parameters())
        losses.append(accelerator.reduce(loss.detach(), "mean").item())
    if accelerator.is_main_process:
        accelerator.save_state(options.output / f"epoch-{epoch + 1}")
        latest.write_text(str(epoch + 1))
        ema.store(unet.parameters())
        ema.copy_to(unet.parameters())
        pipeline = DDPMPipeline(accelerator.unwrap_model(unet), noising)
        pipeline.set_progress_bar_config(disable=True)
        seeded = torch.Generator().manual_seed(0)
        drawn = pipeline(4, seeded, num_inference_steps=4, output_type="np").images
        print(
            f"epoch {epoch + 1}: loss {losses[-1]:.4f}, spread in a stripe "
            f"{drawn.std(1).mean():.3f}"
        )
        ema.restore(unet.parameters())

accelerator.wait_for_everyone()
if accelerator.is_main_process:
    ema.copy_to(unet.parameters())
    DDPMPipeline(accelerator.unwrap_model(unet), noising).save_pretrained(options.output / "final")
accelerator.end_training()
