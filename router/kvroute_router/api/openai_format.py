from kvroute_protocols.apis.body import Json as Json
