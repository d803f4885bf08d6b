name: openai/clip-vit-base-patch32
