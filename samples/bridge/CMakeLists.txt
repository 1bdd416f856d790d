weft_add_sample(weft-bridge)
