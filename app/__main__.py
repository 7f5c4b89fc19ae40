from dopplerlens.app.cli import main

main()
