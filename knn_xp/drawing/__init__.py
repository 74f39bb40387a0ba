"""What plots and reports share: palette, scales, legends, tables. Matplotlib loads on first use."""
