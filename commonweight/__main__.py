from commonweight.cli.main import main

main()
