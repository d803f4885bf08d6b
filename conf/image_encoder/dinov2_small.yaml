name: facebook/dinov2-small
