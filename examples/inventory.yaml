env: {id: inventory:Inventory}
stop: {seconds: 105}
