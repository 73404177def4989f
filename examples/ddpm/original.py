"""The model that port.py ports, as diffusers has it. It gets the port's inputs, in the form of these."""

import torch
from diffusers import UNet2DModel


def build():
    model = UNet2DModel.from_pretrained("google/ddpm-cifar10-32", low_cpu_mem_usage=False)
    return model, (torch.zeros(1, 3, 32, 32), torch.tensor([0]))
