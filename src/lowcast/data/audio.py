"""Audio files as waveforms, and waveforms as the log-mel spectrograms that Whisper takes."""

from pathlib import Path

import numpy as np

from lowcast.formats.arrays import Array
from lowcast.support.errors import InputError, one_line
from lowcast.support.files import check_contents

AUDIO_SUFFIXES = (".wav", ".flac", ".ogg", ".opus", ".mp3")

# Slaney's mel scale is linear up to 1 kHz, and logarithmic above.
_HERTZ_IN_A_MEL = 200 / 3
_KNEE_HERTZ = 1000.0
_LOG_STEP = np.log(6.4) / 27
_DYNAMIC_RANGE = 8.0  # in powers of ten


def read_waveform(path: Path, rate: int) -> Array:
    """Read a file as one channel of float32 at this sampling rate."""
    check_contents(path)
    try:
        import soundfile
        import soxr
    except ImportError as error:
        raise InputError("Reading audio needs soundfile and soxr. Run: pip install 'lowcast[audio]'") from error
    try:
        frames, stored_rate = soundfile.read(path, dtype="float32", always_2d=True)
    except (soundfile.SoundFileError, ValueError) as error:
        raise InputError(f"Cannot read {path} as audio: {one_line(error).rstrip('.')}. Fix or remove it.") from error
    if not len(frames):
        raise InputError(f"{path} holds no sound. Fix or remove it.")
    mono = frames.mean(axis=1)
    return np.asarray(mono if stored_rate == rate else soxr.resample(mono, stored_rate, rate))


def log_mel_spectrogram(waveform: Array, rate: int, window: int, hop: int, bands: int) -> Array:
    """Return [bands, frames], scaled to lie roughly between -1 and 1."""
    padded = np.pad(waveform, window // 2, "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(padded, window)[::hop][:-1]
    hann = np.hanning(window + 1)[:-1]
    power = np.abs(np.fft.rfft(frames * hann)) ** 2
    levels = np.log10(np.maximum(_mel_filters(rate, window, bands) @ power.T, 1e-10))
    levels = np.maximum(levels, levels.max() - _DYNAMIC_RANGE)
    return np.asarray((levels + 4) / 4, np.float32)


def _mel_filters(rate: int, window: int, bands: int) -> Array:
    """Triangles of equal area, evenly spaced in mels: [bands, frequencies]."""
    knee = _KNEE_HERTZ / _HERTZ_IN_A_MEL
    mels = np.linspace(0, knee + np.log(rate / 2 / _KNEE_HERTZ) / _LOG_STEP, bands + 2)
    edges = np.where(mels < knee, mels * _HERTZ_IN_A_MEL, _KNEE_HERTZ * np.exp(_LOG_STEP * (mels - knee)))
    frequencies = np.fft.rfftfreq(window, 1 / rate)
    corners = [edges[band : band + 3] for band in range(bands)]
    return np.array([np.interp(frequencies, each, [0, 2 / (each[2] - each[0]), 0]) for each in corners])
