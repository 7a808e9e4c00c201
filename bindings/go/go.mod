module libattn.example/attn

go 1.24
