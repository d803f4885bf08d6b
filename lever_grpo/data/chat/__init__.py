"""Conversations as other trainers' files hold them."""
