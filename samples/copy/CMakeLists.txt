find_package(OpenSSL REQUIRED COMPONENTS Crypto)
weft_add_sample(weft-copy LIBRARIES OpenSSL::Crypto)
