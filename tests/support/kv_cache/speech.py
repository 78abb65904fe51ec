"""Synthetic speech, as Whisper takes it."""

import functools

import numpy as np
import piper
import scipy.signal
import transformers
from huggingface_hub import hf_hub_download

WHISPER = "openai/whisper-tiny"
SENTENCES = (
    "The morning train was late, so we walked along the river to the old market.",
    "Please close the window before you leave.",
)
_VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
_RATE = 16000


@functools.cache
def spoken_features():
    """One row for each of the sentences."""
    voice = piper.PiperVoice.load(
        *(hf_hub_download("rhasspy/piper-voices", _VOICE + s) for s in ("", ".json"))
    )
    steady = piper.SynthesisConfig(noise_scale=0.0, noise_w_scale=0.0)
    waves = []
    for sentence in SENTENCES:
        wave = np.concatenate([part.audio_float_array for part in voice.synthesize(sentence, steady)])
        waves.append(scipy.signal.resample_poly(wave, _RATE, voice.config.sample_rate))
    extractor = transformers.AutoFeatureExtractor.from_pretrained(WHISPER)
    return extractor(waves, sampling_rate=_RATE, return_tensors="pt").input_features
