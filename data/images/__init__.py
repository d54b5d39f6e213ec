"""Decoding, sizing and augmentation of photographs, scans and screenshots, and datasets of them."""
