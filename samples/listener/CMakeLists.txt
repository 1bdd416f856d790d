weft_add_sample(weft-listener)
