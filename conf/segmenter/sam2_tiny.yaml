name: facebook/sam2.1-hiera-tiny
