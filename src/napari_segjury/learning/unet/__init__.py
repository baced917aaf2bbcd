"""UNET: small U-Net decoders on frozen pretrained encoders. Only `network` and `training` import torch."""
