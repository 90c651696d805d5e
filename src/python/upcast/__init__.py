"""The Python side of Upcast. `upcast.data` prepares text for the program."""
