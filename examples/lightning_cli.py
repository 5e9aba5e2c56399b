"""Train from a YAML file.

python examples/lightning_cli.py fit --config examples/lightning_cli.yaml
"""

from lightning.pytorch.cli import LightningCLI

from lit_collate import DetectionModule, FolderDataModule

if __name__ == "__main__":
    LightningCLI(DetectionModule, FolderDataModule)
