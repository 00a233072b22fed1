"""The baseline for a complete `svcr predict`: import transformers, load OWL-ViT and SigLIP, and run each once.

It decodes no image and loads no tokenizer, so it is a lower bound for a user's own script.
"""

import torch
from transformers import OwlViTForObjectDetection, SiglipModel

MODELS = {"google/owlvit-base-patch32": OwlViTForObjectDetection, "google/siglip-base-patch16-224": SiglipModel}

if __name__ == "__main__":
    for name, architecture in MODELS.items():
        network = architecture.from_pretrained(name, local_files_only=True)
        image_size = network.config.vision_config.image_size
        token_count = network.config.text_config.max_position_embeddings
        with torch.inference_mode():
            input_ids = torch.ones(1, token_count, dtype=torch.long)
            network(input_ids=input_ids, pixel_values=torch.rand(1, 3, image_size, image_size))
