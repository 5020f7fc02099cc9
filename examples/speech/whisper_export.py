"""Whisper as two PyTorch programs, of transformers' own layers and caches."""

import torch
from transformers import DynamicCache, EncoderDecoderCache, StaticCache, WhisperFeatureExtractor
from transformers import WhisperForConditionalGeneration as Whisper

NAME, FRAMES, BINS, LONGEST_TEXT = "openai/whisper-tiny", 3000, 201, 128


class Encoder(torch.nn.Module):
    """From the magnitudes of 30 s of sound to the keys and values that the decoder attends to."""

    def __init__(self, model: Whisper) -> None:
        super().__init__()
        self.encoder = model.get_encoder()
        self.attentions = torch.nn.ModuleList(layer.encoder_attn for layer in model.get_decoder().layers)
        self.register_buffer("bands", torch.tensor(WhisperFeatureExtractor.from_pretrained(NAME).mel_filters.T).float())

    def forward(self, magnitudes: torch.Tensor) -> dict[str, torch.Tensor]:
        levels = (self.bands @ magnitudes**2).clamp(min=1e-10).log10()
        heard = self.encoder((torch.maximum(levels, levels.max() - 8) + 4) / 4).last_hidden_state
        return {
            f"{kind}_{at}": projection(heard).unflatten(2, (layer.num_heads, -1)).transpose(1, 2)
            for at, layer in enumerate(self.attentions)
            for kind, projection in (("keys", layer.k_proj), ("values", layer.v_proj))
        }


class Decoder(torch.nn.Module):
    """One token's step. Its own keys and values are buffers, and so become state."""

    def __init__(self, model: Whisper) -> None:
        super().__init__()
        self.decoder, self.head, config = model.get_decoder(), model.proj_out, model.config
        self.cache, heads = StaticCache(config, LONGEST_TEXT), config.decoder_attention_heads
        self.cache.early_initialization(1, heads, config.d_model // heads, torch.float32, "cpu")
        for at, layer in enumerate(self.cache.layers):
            for name in ("keys", "values", "cumulative_length"):
                self.register_buffer(f"own_{name}_{at}", getattr(layer, name), persistent=False)

    def forward(self, token: torch.Tensor, position: torch.Tensor, **heard: torch.Tensor) -> torch.Tensor:
        crossed = DynamicCache([(heard[f"keys_{at}"], heard[f"values_{at}"]) for at in range(len(heard) // 2)])
        for layer in self.cache.layers:
            layer.cumulative_length.copy_(position[0])
        made = self.decoder(
            input_ids=token,
            position_ids=position[None],
            encoder_hidden_states=heard["keys_0"],  # It is not read, since the cache has its keys.
            past_key_values=EncoderDecoderCache(self.cache, crossed),
            use_cache=True,
        )
        return self.head(made.last_hidden_state)


@torch.no_grad()
def export() -> tuple[Encoder, Decoder]:
    model = Whisper.from_pretrained(NAME).eval()
    encoder, decoder, silence = Encoder(model), Decoder(model), torch.zeros(1, BINS, FRAMES)
    torch.export.save(torch.export.export(encoder, (silence,)), "encoder.pt2")
    first = torch.tensor([[0]]), torch.tensor([0])
    torch.export.save(torch.export.export(decoder, first, encoder(silence), strict=True), "decoder.pt2")
    return encoder, decoder
