"""`gpuctl simulate`: placing what waits, and asking what if."""
