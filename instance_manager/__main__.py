from instance_manager.cli.main import main

main()
