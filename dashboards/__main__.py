from pathlib import Path

from dashboards.files import generate_files

for name, text in generate_files().items():
    (Path(__file__).parent / name).write_text(text, encoding="utf-8")
