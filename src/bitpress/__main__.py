from bitpress.cli import app

app(prog_name="bitpress")
