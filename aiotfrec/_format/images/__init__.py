"""From encoded images to pixels: libjpeg-turbo or Pillow, then the crop, the flip and the resize."""
