from hvd_tf._launcher.command import horovodrun as run_commandline

if __name__ == "__main__":
    run_commandline()
