from sdeid.runner.cli import command

if __name__ == "__main__":
    command()
