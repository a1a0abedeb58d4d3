from scrapy_convoy.cli import main

if __name__ == "__main__":
    main()
