weft_add_sample(weft-connect)
