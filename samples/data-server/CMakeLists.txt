weft_add_sample(weft-data-server)
