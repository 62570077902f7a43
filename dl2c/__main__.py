from dl2c.cli import app

app(prog_name="dl2c")
